//! Text to policy, and policy to decision.
