"""Looking inside a model: blobs, gradients, summaries and plots."""
