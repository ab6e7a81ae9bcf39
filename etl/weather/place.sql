SELECT $city AS city, $area AS area, $latitude AS latitude, $longitude AS longitude
