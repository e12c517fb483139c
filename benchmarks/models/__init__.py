"""Whether healthy mixed-precision runs of library models pass. The models are held out, so tune nothing on them."""
