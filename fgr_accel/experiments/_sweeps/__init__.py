"""What `recipes/reproduce.py` runs: grids of trainings and other studies, and their tables and plots."""
