"""A Streamlit app over the warehouse, the reports and the run history. It only reads."""
