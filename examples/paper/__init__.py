"""The papers' experiments. See docs/papers.md."""
