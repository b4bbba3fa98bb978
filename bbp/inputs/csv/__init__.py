"""Reading CSV files as people and spreadsheets save them."""
