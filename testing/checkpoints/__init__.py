"""Small checkpoints of each family, and the published configs."""
