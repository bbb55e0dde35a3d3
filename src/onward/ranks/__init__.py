"""What several processes need in common: collectives, seeding, logging and signals."""
