"""General photos and texts that come with the package."""
