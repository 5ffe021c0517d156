"""Rows for fusion models: from tables, from the files of VQA v2 and VCR, and from UNITER's stores."""
