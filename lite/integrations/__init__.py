"""What Lite knows about other libraries, a file each. Lite never imports one that the script has not imported."""
