//! Calls and thinking as models really write them, whole and streamed.
