"""Reads a user's images from class directories or a table, and groups and splits them."""
