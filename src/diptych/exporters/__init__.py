"""A dual encoder in the formats of other libraries."""
