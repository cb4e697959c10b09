"""The output is one vector, which lies near those of similar images."""
