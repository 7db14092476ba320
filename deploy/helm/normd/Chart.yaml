apiVersion: v2
name: normd
description: A gRPC service for batch, group, instance, layer and RMS normalization
version: 0.2.0
appVersion: 0.2.0
# For gRPC probes.
kubeVersion: ">=1.27.0-0"
