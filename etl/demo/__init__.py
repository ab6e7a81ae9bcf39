"""Every pipeline, run through its real client against invented data on loopback."""
