"""Speed beside the peers. These need the `peers` extra."""
