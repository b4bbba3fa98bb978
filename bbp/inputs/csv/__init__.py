"""Reading measurements from CSV files as people and spreadsheets save them."""
