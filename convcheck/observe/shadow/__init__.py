"""The shadow step: every low-precision operator of a disposable rerun is held to fp32."""
