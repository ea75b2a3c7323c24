//! Which ops become a product's extras, and that the results stay the same.

use std::sync::Arc;

use super::fuse;
use crate::reference::Reference;
use crate::{
    Activation, Basis, Builder, DType, Layout, LowRank, Matrix, NoFuse, Op, Projection, Role, RowClass, Term, Value,
};

const WIDTH: usize = 256;

fn numbers(count: usize, seed: usize) -> Vec<f64> {
    (0..count).map(|at| ((at * at + seed * 37) as f64).sin()).collect()
}

fn matrix(rows: usize, cols: usize, seed: usize) -> Matrix {
    Matrix::new(rows, cols, Layout::Dense(DType::F32), Arc::new(DType::F32.encode(&numbers(rows * cols, seed))))
}

fn plain(seed: usize) -> Projection {
    Projection::new(matrix(WIDTH, WIDTH, seed), None)
}

fn normed(builder: &mut Builder, x: Value, width: usize) -> Value {
    let norm = builder.norm(numbers(width, 3).into_iter().map(|it| it as f32).collect(), 1e-3);
    builder.rms_norm(x, norm)
}

/// The names of the ops of a gated block with these projections, once a back end that `accepts` them has had them fused.
fn fused_block(adapters: usize, projections: [Projection; 3], accepts: fn(&Op) -> bool) -> Vec<String> {
    let mut builder = Builder::default().with_adapters(adapters);
    let table = builder.matrix(matrix(4, WIDTH, 9));
    let [gate, up, down] = projections.map(|projection| builder.layer(projection, 0.5));
    let x = builder.embed(table);
    let input = normed(&mut builder, x, WIDTH);
    let [gate, up] = builder.project(input, [gate, up]);
    let up = normed(&mut builder, up, 64);
    let hidden = builder.gate(Activation::Silu, gate, up);
    let [term] = builder.project(hidden, [down]);
    let out = builder.add(x, term);
    let plan = builder.finish_with_hidden_states(out);

    let result = |ops: &[Op]| {
        let mut reference = Reference::new(plan.graph.matrices()).unwrap();
        for (value, role) in plan.graph.values() {
            if let Role::Constant(numbers) = role {
                reference.set(*value, numbers.iter().map(|&it| it.into()).collect());
            }
        }
        reference.set(plan.ports.tokens, vec![1.0, 3.0, 2.0]);
        reference.set(plan.ports.adapters, vec![0.0, 2.0, 1.0]);
        ops.iter().for_each(|op| reference.run(op));
        reference.get(out).to_vec()
    };
    let ops = fuse(&plan.graph, &plan.stages[0], RowClass::One, NoFuse::default(), accepts);
    for (fused, recorded) in result(&ops).into_iter().zip(result(&plan.stages[0])) {
        assert!((fused - recorded).abs() < 1e-9, "{fused} is not {recorded}");
    }
    ops.iter().map(|op| op.to_string().split(' ').next().unwrap().into()).collect()
}

fn adapted(seed: usize, numbers: &[Option<usize>]) -> Projection {
    let terms = Vec::from_iter(numbers.iter().map(|&number| Term { rank: 3, scale: 0.7, number }));
    let rank = 3 * terms.len();
    let low_rank = LowRank { down: matrix(rank, WIDTH, seed + 4), up: matrix(WIDTH, rank, seed + 5), terms };
    Projection { low_rank: Some(low_rank), ..plain(seed) }
}

fn rotated(seed: usize, order: fn(u32) -> u32, sign: f32) -> Projection {
    let signs = (0..WIDTH).map(|col| if col % 3 == 0 { sign } else { 1.0 }).collect();
    let basis = Basis { order: Some((0..WIDTH as u32).map(order).collect()), signs: Some(signs), block: WIDTH };
    Projection { basis: Some(basis), ..plain(seed) }
}

#[test]
fn adapters_join_their_products_whether_or_not_tokens_choose_among_them() {
    let products = ["linear+norm+adapter", "linear+gating+adapter+residual"];
    let always = [adapted(0, &[None]), plain(1), adapted(2, &[None, None])];
    assert_eq!(fused_block(0, always, |_| true), [&["embed"][..], &products].concat());
    let chosen = [0, 1, 2].map(|seed| adapted(seed, &[Some(1), Some(2)]));
    assert_eq!(fused_block(2, chosen, |_| true).into_iter().filter(|it| it != "embed").collect::<Vec<_>>(), products);
}

#[test]
fn a_change_of_basis_joins_its_product_only_if_it_flips_signs_and_moves_whole_runs() {
    let block = |order, sign| fused_block(0, [plain(0), rotated(1, order, sign), rotated(2, order, sign)], |_| true);
    assert_eq!(
        block(|col| col ^ 128, -1.0),
        ["embed", "linear+norm", "linear+norm+basis", "linear+gating+basis+residual"]
    );
    for names in [block(|col| col ^ 64, -1.0), block(|col| col % 128, -1.0), block(|col| col, 0.5)] {
        assert_eq!(names.iter().filter(|name| *name == "change_basis").count(), 2, "{names:?}");
    }
}

#[test]
fn a_back_end_that_takes_no_extras_is_given_none() {
    let names = fused_block(0, [adapted(0, &[None]), plain(1), rotated(2, |col| col, -1.0)], |op| !op.is_by_request());
    assert!(
        names.iter().all(|name| !["+gating", "+basis", "+adapter"].iter().any(|extra| name.contains(extra))),
        "{names:?}"
    );
}
