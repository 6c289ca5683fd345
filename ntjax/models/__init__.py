"""The zoo, weight import, and adapters for users' own models."""
