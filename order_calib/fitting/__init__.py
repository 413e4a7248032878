"""`oc.fit`: from labelled logits to a calibrator."""
