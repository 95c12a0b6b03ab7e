"""Loading, running and saving the models."""
