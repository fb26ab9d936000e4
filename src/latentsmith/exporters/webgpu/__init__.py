"""A model as a static folder that draws pictures in a browser."""
