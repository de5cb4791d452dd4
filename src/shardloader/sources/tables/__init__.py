"""Users' tables: read the file (sheets), type its columns (columns), give each case its row."""
