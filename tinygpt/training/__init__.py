"""From a budget to a plan, and from a plan to a saved model."""
