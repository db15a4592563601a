"""Tables that are read by partition, on local threads or a cluster, and never fully loaded into memory."""
