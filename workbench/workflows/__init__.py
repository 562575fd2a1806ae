"""What joins the layers: planning a sweep and running it."""
