"""Records and shows what a job did."""
