"""Labelled images for the recipes, and shifts to test on. Nothing here is public yet."""
