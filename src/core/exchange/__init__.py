"""What passes between ranks, through the store of the job. Sees names and bytes only."""
