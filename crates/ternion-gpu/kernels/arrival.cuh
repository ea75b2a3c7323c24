// Lets the last of several blocks to finish combine their parts, in a fixed order, with no second launch.

// Every thread of the block calls it, after its stores. The count wraps to zero, ready for the next launch.
DEVICE bool arrives_last(u32* arrivals, u32 blocks) {
    __shared__ bool is_last;
    finish_stores();
    __syncthreads();  // The block's part is written, and its arrival publishes all of it.
    if (blocks == 1) return true;
    if (threadIdx.x == 0) is_last = count_arrival(arrivals, blocks - 1) == blocks - 1;
    __syncthreads();
    return is_last;
}
