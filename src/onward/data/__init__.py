"""Which samples a step holds, and reading them."""
