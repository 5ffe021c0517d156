"""Parameter search: its options, its space, and the study that workers share."""
