"""The hardware under the workers. Only this package speaks to a vendor's library or reads a sensor."""
