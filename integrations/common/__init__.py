"""What every adapter uses: its options, its conversations, and the lookup from a result to its run."""
