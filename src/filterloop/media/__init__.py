"""Images and video: from a file to what a model is given. Text models never import the decoders."""
