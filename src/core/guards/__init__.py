"""Protection for DataLoader workers and datasets."""
