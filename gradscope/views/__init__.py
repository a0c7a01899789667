"""How a result is shown: `kinds/` says what to show, as blocks, and `render/` draws them."""
