"""Kaggle's Ventilator Pressure Prediction as a task, with its matcher and its simulator."""
