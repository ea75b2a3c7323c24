// Each row as 8-bit codes and a step.
# include "int8"

fn run() {
    let start = group * args.width;
    var top = 0u;
    for (var column = thread; column < args.width; column += THREADS) {
        top = max(top, magnitude_bits(x_at(start + column)));
    }
    let gain = int8_gain(team_max(top, THREADS));
    for (var column = thread; column < args.width; column += THREADS) {
        codes_set(start + column, select(round(x_at(start + column) * gain), 0.0, is_nan(gain)));
    }
    if thread == 0u {
        steps[group] = 1.0 / gain;
    }
}
