"""`edgekiln build --ray`: jobs as Ray tasks. Ray is optional and slow to import, so functions import it themselves."""
