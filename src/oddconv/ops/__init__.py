"""What each operator means, one definition to a module; and sites and rulebooks as data."""
