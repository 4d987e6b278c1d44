"""The methods, one per file. Importing a file registers its trainers."""
