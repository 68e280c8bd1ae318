"""The forms a net takes on its way to machine code: traced net, equations, plan and loops."""
