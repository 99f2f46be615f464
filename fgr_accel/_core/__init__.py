"""What several packages share. Any package may import these modules directly, and none is public."""
