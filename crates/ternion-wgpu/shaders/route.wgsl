// Each token's experts and their shares.
# include "routing"

fn run() {
    rank_experts(group);
    store_routing(group);
}
