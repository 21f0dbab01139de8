"""The practice model, a small latent diffusion model that ships in the package, and the world that it draws."""
