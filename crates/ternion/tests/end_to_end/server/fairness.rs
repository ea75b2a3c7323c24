//! No request keeps the others waiting.
