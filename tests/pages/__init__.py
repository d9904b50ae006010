"""Browser tests. They are a package, so that they share one Chromium and close it before other tests run."""
