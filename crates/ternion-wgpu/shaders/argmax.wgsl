// Each row's first largest logit.
# include "logits"

fn run() {
    let best = best_of_all(own_best_after(Best(NONE, 0u)));
    if thread == 0u {
        out[group] = select(NO_TOKEN, best.token, is_sound(best.key));
    }
}
