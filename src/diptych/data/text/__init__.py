"""Text files, captions, class names and tokenizers."""
