"""Making each rank's gradients those of the whole batch."""
