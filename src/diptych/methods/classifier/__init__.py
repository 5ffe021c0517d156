"""A classifier on a frozen encoder: heads that cross-validation chooses among and mixes."""
