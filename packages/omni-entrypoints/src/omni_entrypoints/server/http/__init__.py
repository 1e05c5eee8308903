"""HTTP plumbing that the routes share."""
